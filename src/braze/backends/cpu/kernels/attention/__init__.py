"""The attention core, the places that its keys come from, and the kernels on top."""
