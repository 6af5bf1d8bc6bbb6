"""Sends a manager what no scheduler would, and finds the least input that harms it.

`inputs` makes the requests from a seed: first good ones, then each with one fault, then at random.
A `target` carries them over either connection. After each, the `oracle` polls the manager and says
whether it has crashed, hung or gone wrong. The `campaign` runs that loop within its bounds, and has
`shrink` cut down what did the harm. `corpus` writes the inputs out for other fuzzers.
"""
