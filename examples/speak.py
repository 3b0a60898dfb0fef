"""Reads text aloud into a WAV file, with a Piper voice compiled from ONNX once for every length.

`python examples/speak.py "Hello, world." -o hello.wav` needs the `examples` extra, and the program espeak-ng to turn
text into phonemes. If there is no artifact yet, it is compiled first, which needs the `onnx` extra too.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import gradkiln as gk

REPOSITORY, VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# "Hello, world. This voice was compiled once, for every length."
PHONEMES = "həlˈəʊ, wˈɜːld. ðɪs vˈɔɪs wɒz kəmpˈaɪld wˈʌns, fɔːɹ ˈɛvɹɪ lˈɛŋθ."  # noqa: RUF001
PAUSE_SECONDS = 0.2


def compile_voice(artifact):
    """Download the voice, and compile it as one would at a prompt. How long the sound is comes from the data."""
    sizes = ["--dim", "batch_size=1"]
    command = ["gradkiln", "compile", hf_hub_download(REPOSITORY, VOICE), *sizes, "-o", str(artifact)]
    subprocess.run([sys.executable, "-m", *command], check=True, stdout=sys.stderr)


def phonemes_of(text, language):
    """Return text in the International Phonetic Alphabet. espeak-ng drops the punctuation, so it gets each clause."""
    clauses = []
    for words, mark in re.findall(r"(?s)(.+?)(?:([,.:;!?])(?:\s+|$)|$)", text.strip()):
        command = ["espeak-ng", "-q", "--ipa", "-v", language, "--stdin"]
        spoken = subprocess.run(command, input=words, capture_output=True, encoding="utf-8", check=True).stdout
        clauses.append(" ".join(spoken.split()) + mark)
    return " ".join(clauses)


def sound_of(program, phonemes, settings):
    """Return the samples of one sentence. The voice wants a start, an end, and a gap after each phoneme."""
    table, noise = settings["phoneme_id_map"], settings["inference"]
    symbols = "^_" + "".join(f"{phoneme}_" for phoneme in phonemes if phoneme in table) + "$"
    ids = np.int64([[number for symbol in symbols for number in table[symbol]]])
    scales = np.float32([noise["noise_scale"], noise["length_scale"], noise["noise_w"]])
    return program(ids, np.int64([ids.shape[1]]), scales).ravel()


def write_wav(path, samples, rate):
    """Write one channel of 16 bits, as loud as it can be."""
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples * (32767 / max(abs(samples).max(), 0.01))).astype("<i2").tobytes())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", help="default: a greeting, whose phonemes are built in")
    parser.add_argument("--phonemes", action="store_true", help="the text is in IPA already, and needs no espeak-ng")
    parser.add_argument("-o", "--output", type=Path, default="speech.wav", help="default: %(default)s")
    parser.add_argument("--artifact", type=Path, default="voice.gk", help="default: %(default)s")
    options = parser.parse_args()
    needs_espeak = options.text is not None and not options.phonemes
    if options.text is not None and not options.text.strip():
        parser.error("there is nothing to say")
    if needs_espeak and not shutil.which("espeak-ng"):
        parser.error("turning text into phonemes needs the program espeak-ng; install it, or use --phonemes")
    settings = json.loads(Path(hf_hub_download(REPOSITORY, f"{VOICE}.json")).read_text(encoding="utf-8"))
    phonemes = phonemes_of(options.text, settings["espeak"]["voice"]) if needs_espeak else options.text or PHONEMES
    if not options.artifact.exists():
        compile_voice(options.artifact)
    program, rate = gk.aot.load(options.artifact), settings["audio"]["sample_rate"]
    pause = np.zeros(int(PAUSE_SECONDS * rate), np.float32)
    sentences = re.split(r"(?<=[.!?])\s+", phonemes.strip())
    samples = np.concatenate([part for x in sentences for part in (sound_of(program, x, settings), pause)])
    write_wav(options.output, samples, rate)
    print(f"{options.output}: {len(samples) / rate:.1f} s")
