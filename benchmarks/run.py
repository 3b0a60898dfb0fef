"""Measures everything in docs/performance.md, and prints its tables. Needs Linux and the `benchmarks` extra."""

import argparse
import importlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import changing
import costs
import guards
import language_model
import mixed
import onnx_files
import pretrained
import recurrent
import shipping
import symbolic
import traffic
import waiting
from race import race
from runners import OURS, OURS_CROWDED, OURS_EAGER, PEERS, TUNED, Entrant

PARTS = (
    "workloads", "awkward", "modes", "compiling", "waiting", "guards", "shipping", "onnx", "traffic", "symbolic",
    "changing", "pretrained", "autocast", "llama", "recurrent", "ranks",
)  # fmt: skip


def _row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def _header(*titles):
    print()
    _row(*titles)
    _row(*["---"] * len(titles))


def _speed_table(names, entrant, peers, ours, options):
    """Race `entrant(runner, name)` on each workload, and return the figures. The speedup is that of `OURS`."""
    runners, results = (*peers, *ours), {}
    _header("Workload", *(f"{runner}, ms" for runner in runners), "Speedup")
    for name in names:
        if name.startswith(tuple(options.only)):
            entrants = [entrant(runner, name) for runner in runners]
            figures = results[name] = race([each for each in entrants if each.can_run])
            times = (f"{1e3 * figures[runner].call:.3g}" if runner in figures else "" for runner in runners)
            _row(f"`{name}`", *times, f"{min(figures[p].call for p in peers if p in figures) / figures[OURS].call:.2f}")
    return results


def _speeds(suite, options):
    workloads = importlib.import_module(suite).WORKLOADS
    peers = [p for p in PEERS if p not in options.without and any(Entrant(p, suite, n).can_run for n in workloads)]
    return _speed_table(workloads, lambda runner, name: Entrant(runner, suite, name), peers, [OURS], options)


def _first_calls_and_memory(results):
    _header("Workload", "First calls, s", "torch.compile's, s", "Peak, MiB", "torch's, MiB", "Arena over bytes alive")
    for name, figures in results.items():
        arena, alive = costs.arena_and_alive(Entrant(OURS, "workloads", name))
        theirs = f"{figures['torch.compile'].first:.1f}" if "torch.compile" in figures else ""
        peaks = (f"{figures[runner].peak:.0f}" for runner in (OURS, "torch"))
        _row(f"`{name}`", f"{figures[OURS].first:.1f}", theirs, *peaks, f"{arena / alive:.2f}" if alive else "no arena")


def _modes():
    _header("Workload", "Eager time over torch's", "Time on twice as many threads as cores, over the usual")
    for name in ("train_gpt", "train_cnn"):
        figures = race([Entrant(runner, "workloads", name) for runner in ("torch", OURS_EAGER, OURS, OURS_CROWDED)])
        theirs, eager, usual, crowded = (each.call for each in figures.values())
        _row(f"`{name}`", f"{eager / theirs:.1f}", f"{crowded / usual:.2f}")


def _compiling():
    _header("Measure", "First, s", "Second, s", "Ratio")
    for kind, count in (("layers", 4), ("steps", 32)):
        small, large = (costs.compile_seconds(kind, n) for n in (count, 10 * count))
        _row(f"Compiling {count} and {10 * count} {kind}", f"{small:.1f}", f"{large:.1f}", f"{large / small:.1f}")
    numpy, ours = costs.import_seconds("numpy", "gradkiln")
    _row("Importing `numpy` and `gradkiln`", f"{numpy:.2f}", f"{ours:.2f}", f"{ours / numpy:.1f}")


def _waiting():
    _header("What another thread compiles", "Compile, s", "Usual step, ms", "Longest step, ms", "Over the compile")
    for case in waiting.CASES:
        seconds, usual, longest = costs.in_a_new_process(waiting.waits, case)
        _row(case, f"{seconds:.1f}", f"{1e3 * usual:.3g}", f"{1e3 * longest:.0f}", f"{longest / seconds:.2f}")


def _guards():
    _header("A list of pairs", "Memory added, MB", "Call, ms")
    for count, is_read in ((50_000, False), (150_000, False), (50_000, True)):
        megabytes, seconds = costs.in_a_new_process(guards.samples, count, is_read)
        _row(f"{'Summing' if is_read else 'The length of'} {count:,}", f"{megabytes:.1f}", f"{1e3 * seconds:.3g}")
    _header("Tiny layers", "200 parameters, ms", "2,000, ms", "Ratio")
    for title, trains in (("Inference", False), ("A step of Adam", True)):
        few, many = costs.in_a_new_process(guards.parameters, (200, 2000), trains)
        _row(title, f"{1e3 * few:.3g}", f"{1e3 * many:.3g}", f"{many / few:.1f}")


def _shipping():
    with tempfile.TemporaryDirectory() as folder:
        _header("Entry point", "JIT, ms", "Artifact, ms", "Ratio")
        for name, jit, artifact in costs.in_a_new_process(shipping.speeds, Path(folder)):
            _row(name, f"{1e3 * jit:.3g}", f"{1e3 * artifact:.3g}", f"{artifact / jit:.2f}")
        size = costs.in_a_new_process(shipping.prepare_starts, Path(folder))
        _header("From process start to ResNet-18's first result", "Seconds", "Over ONNX Runtime's")
        for name, seconds in (times := shipping.starts(Path(folder))).items():
            _row(name, f"{seconds:.3f}", f"{seconds / times['ONNX Runtime']:.2f}")
    print(f"\nResNet-18's shared library has {size:,} bytes.")


def _onnx():
    _header("Model", "onnxruntime, ms", "gradkiln, ms", "Speedup", "Relative error")
    for name in onnx_files.MODELS:
        with tempfile.TemporaryDirectory() as folder:
            entrants, error = costs.in_a_new_process(onnx_files.entrants, name, Path(folder))
            theirs, ours = (figures.call for figures in race(entrants).values())
        _row(name, f"{1e3 * theirs:.3g}", f"{1e3 * ours:.3g}", f"{theirs / ours:.2f}", f"{error:.1e}")
    ratios = "Distance from float32", "Over onnxruntime's", "Artifact, MB", "Over the file's size"
    _header("Quantised model", "onnxruntime, ms", "gradkiln, ms", "Speedup", *ratios)
    for name in onnx_files.QUANTIZED:
        with tempfile.TemporaryDirectory() as folder:
            entrants, distances, sizes = costs.in_a_new_process(onnx_files.quantized_entrants, name, Path(folder))
            theirs, ours = (figures.call for figures in race(entrants).values())
        speeds = f"{1e3 * theirs:.3g}", f"{1e3 * ours:.3g}", f"{theirs / ours:.2f}"
        accuracy = f"{distances[1]:.3f}", f"{distances[1] / distances[0]:.2f}"
        _row(name, *speeds, *accuracy, f"{sizes[1] / 1e6:.1f}", f"{sizes[1] / sizes[0]:.2f}")


def _traffic():
    with tempfile.TemporaryDirectory() as folder:
        paths = costs.in_a_new_process(traffic.files, Path(folder))
        _header("Lengths", *(f"{runner}, ms a request" for runner in paths), "Speedup", "Largest difference")
        for lengths in traffic.LENGTHS:
            figures = race([traffic.TrafficEntrant(runner, lengths, path) for runner, path in paths.items()])
            *theirs, ours = times = [1e3 * each.call / traffic.REQUESTS for each in figures.values()]
            difference = costs.in_a_new_process(traffic.largest_difference, paths, lengths)
            _row(lengths, *(f"{time:.3g}" for time in times), f"{min(theirs) / ours:.2f}", f"{difference:.1e}")
        _header("Resident memory", "After 3 lengths, MiB", "After all lengths, MiB")
        for runner, path in paths.items():
            _row(runner, *(f"{size:.0f}" for size in costs.in_a_new_process(traffic.memory, runner, path)))


def _symbolic(options):
    speeds = "Static, ms", "Symbolic, ms", "Relative speed"
    _header("Workload", *speeds, "Static first calls, s", "Symbolic, s", "Ratio", "Serves other sizes")
    for name in symbolic.AXES:
        if name.startswith(tuple(options.only)):
            static, varying = race([Entrant(OURS, "workloads", name), symbolic.SymbolicEntrant(name)]).values()
            calls = f"{1e3 * static.call:.3g}", f"{1e3 * varying.call:.3g}", f"{static.call / varying.call:.2f}"
            firsts = f"{static.first:.1f}", f"{varying.first:.1f}", f"{varying.first / static.first:.2f}"
            _row(f"`{name}`", *calls, *firsts, "yes" if varying.finding else "NO")


def _changing():
    _header("Loop", "Way", "Traces", "Whole loop, s", "Usual step, ms")
    for title, loop in changing.LOOPS.items():
        for way, (traces, whole, step) in changing.figures(loop).items():
            _row(title, way, f"{traces:.0f}", f"{whole:.2f}", f"{1e3 * step:.3g}")


def _pretrained(options):
    peers = [peer for peer in pretrained.PEERS if peer not in options.without]
    ours = pretrained.BACKEND, OURS
    results = _speed_table(pretrained.WORKLOADS, pretrained.PretrainedEntrant, peers, ours, options)
    if "torch.compile" in peers:
        firsts = "Its first calls, s", "torch.compile's, s", "Ratio"
        _header("Workload", "The back end's speedup over torch.compile", *firsts)
        for name, figures in results.items():
            ours, theirs = figures[pretrained.BACKEND], figures["torch.compile"]
            firsts = f"{ours.first:.1f}", f"{theirs.first:.1f}", f"{ours.first / theirs.first:.2f}"
            _row(f"`{name}`", f"{theirs.call / ours.call:.2f}", *firsts)


def _autocast(options):
    peers = [peer for peer in ("torch", "torch.compile") if peer not in options.without]
    _header("Workload", "float32, ms", *(f"{runner} in autocast, ms" for runner in (*peers, OURS)), "Over float32")
    for name in mixed.WORKLOADS:
        if name.startswith(tuple(options.only)):
            times = [1e3 * figures.call for figures in race(mixed.entrants(name, peers)).values()]
            _row(f"`{name}`", *(f"{time:.3g}" for time in times), f"{times[0] / times[-1]:.2f}")
    plain, narrow = (costs.in_a_new_process(mixed.demo_loss, is_mixed) for is_mixed in (False, True))
    print(f"\nThe demo's validation loss is {plain:.4f} in float32, and {narrow:.4f} in autocast.")


def _llama(options):
    if missing := [tool for tool in language_model.TOOLS if not shutil.which(tool)]:
        print(f"\nThe race against llama.cpp is left out, since PATH has no {' and no '.join(missing)}.")
        return
    measures = "Prompt, tokens a second", "Decoding, tokens a second", "Size, MB", "Perplexity"
    _header("Precision", *(title for measure in measures for title in (measure, "llama.cpp's", "Ratio")))
    for precision in language_model.PRECISIONS:
        if precision.startswith(tuple(options.only)):
            with tempfile.TemporaryDirectory() as folder:
                theirs, ours = costs.in_a_new_process(language_model.figures, precision, options.text, Path(folder))
            pairs = zip(ours, theirs, strict=True)
            _row(f"`{precision}`", *(cell for a, b in pairs for cell in (f"{a:.4g}", f"{b:.4g}", f"{a / b:.2f}")))


def _recurrent(options):
    _speeds("recurrent", options)
    _header("Compiling a training step", "40 steps, s", "4,000 steps, s", "Ratio")
    for kind in ("LSTM", "GRU"):
        short, long = (costs.in_a_new_process(recurrent.compile_seconds, kind, steps) for steps in (40, 4000))
        _row(kind, f"{short:.1f}", f"{long:.1f}", f"{long / short:.2f}")


def _ranks():
    command = ["mpiexec", "-n", "2", sys.executable, Path(__file__).with_name("scaling.py")]
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    found = json.loads(
        subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | {"PATH": path}, check=True).stdout
    )
    _header("`train_gpt`, one thread a rank", "Step, ms", "Samples a second", "Over one rank's")
    for way, title, ranks in (
        ("alone", "One rank", 1),
        ("together", "Two ranks", 2),
        ("apart", "Two that send nothing", 2),
    ):
        seconds = found["seconds"][way]
        ratio = ranks * found["seconds"]["alone"] / seconds
        _row(title, f"{1e3 * seconds:.3g}", f"{ranks * found['samples'] / seconds:.0f}", f"{ratio:.2f}")
    print(f"\nEach step sums {found['bytes']:,} bytes of gradients.")


def _draw(results, path):
    from matplotlib.figure import Figure

    figure = Figure((8, 1 + 0.5 * len(results)), layout="constrained")
    axes, colours = figure.subplots(), ("#bbbbbb", "#777777", "#88ccee", "#4477aa", "#ee7733")
    runners = [runner for runner in (*PEERS, OURS) if runner != TUNED]
    for place, (runner, colour) in enumerate(zip(runners, colours, strict=True)):
        speeds = [each["torch"].call / each[runner].call if runner in each else 0 for each in results.values()]
        axes.barh([row + 0.17 * (place - 2) for row in range(len(results))], speeds, 0.17, color=colour, label=runner)
    axes.set_yticks(range(len(results)), list(results))
    axes.set(xscale="log", xlabel="Speed over PyTorch eager's (longer is faster)", ylim=(len(results) - 0.5, -0.5))
    axes.set_xticks(ticks := [0.5, 1, 2, 4, 8, 16], [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.legend(loc="lower right")
    importlib.import_module("matplotlib").rcParams["svg.fonttype"] = "none"
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.endswith(".svg") else None)


def main():
    """Run the parts that the command line asks for."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=(*PARTS, "gpu"), default=PARTS, help="default: all but gpu")
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="NAME", help="workloads, or the starts of their names"
    )
    peers = *PEERS[1:], "openvino"
    parser.add_argument("--without", nargs="+", choices=peers, default=(), help="peers to leave out")
    parser.add_argument("--chart", metavar="FILE", help="draw the main workloads here")
    parser.add_argument("--text", type=Path, metavar="FILE", help="for perplexity; default: Python's help topics")
    options = parser.parse_args()
    if "workloads" in options.parts:
        results = _speeds("workloads", options)
        _first_calls_and_memory(results)
        if options.chart:
            _draw(results, options.chart)
    if "awkward" in options.parts:
        _speeds("awkward", options)
    if "modes" in options.parts:
        _modes()
    if "compiling" in options.parts:
        _compiling()
    if "waiting" in options.parts:
        _waiting()
    if "guards" in options.parts:
        _guards()
    if "shipping" in options.parts:
        _shipping()
    if "onnx" in options.parts:
        _onnx()
    if "traffic" in options.parts:
        _traffic()
    if "symbolic" in options.parts:
        _symbolic(options)
    if "changing" in options.parts:
        _changing()
    if "pretrained" in options.parts:
        _pretrained(options)
    if "autocast" in options.parts:
        _autocast(options)
    if "llama" in options.parts:
        _llama(options)
    if "recurrent" in options.parts:
        _recurrent(options)
    if "ranks" in options.parts:
        _ranks()
    if "gpu" in options.parts:
        _speeds("gpu", options)


if __name__ == "__main__":
    main()
