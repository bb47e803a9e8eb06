"""CUDA's autocast, arithmetic and loss scaler on a CPU, and the choice between that and a GPU."""
