"""Plan: choosing which builder takes which run of a queue's operations."""
