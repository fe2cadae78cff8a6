"""The parts that models are made of.

A step is recorded and replayed as a launch graph, so a layer uses only operators and views, on
buffers whose addresses never change. Anything else goes through `runtime.graph.submit_on_host`.
"""
