"""Runs a training loop in FP32 and in 16 bits, compares the weight updates, and names the fault.

gate.py is the way in. runs.py calls the user's function under a `Watcher`, which records a
`RunHistory`. errors.py measures how far two of those are apart, and allowance.py says how much of
that rounding explains, from a run under control.py. judge.py gives the verdict. breakdowns.py
recognises a run that cannot be compared, and faults.py each known fault of one that can.
"""
