"""What the passes do with branches and loops.

| File | Job |
| --- | --- |
| `bodies.py` | Runs a pass on each body |
| `pruning.py` | Drops the results that nothing uses, and what only they need |
| `batching.py` | Makes one product, outside a scan, of those of all its trips |
| `motion.py` | Moves free values into bodies, and work that does not vary out of loops |
| `gradients.py` | Differentiates the branches and loops of a finished graph |
| `straightening.py` | Takes away a node whose body runs once or never, and unrolls scans for CUDA |
"""
