"""What `enable` and the backend share: whether convgrad takes one of PyTorch's calls, decided once for each kind."""
