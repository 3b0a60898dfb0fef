"""The CPU schedules. `backend.py` picks one for each kernel, and each file begins with a sketch of its loop nest."""
