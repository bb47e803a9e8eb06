"""Precision modes, CUDA emulation, fp32 regions and the guard. Needs only torch and yaml."""
