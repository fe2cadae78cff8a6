"""`braze.fuse` against eager PyTorch and other ways to speed it up."""
