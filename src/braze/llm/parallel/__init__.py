"""A model over several ranks.

One driver schedules, and sends each step's plan to the workers, which hold the weights and exchange
tensors among themselves. Start reading at `loader.py`, then `engine.py` and `worker.py`.
"""
