"""Precisions, devices, pinned switches and the machine's description."""
