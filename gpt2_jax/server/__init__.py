"""OpenAI's HTTP API, as a thin layer over the engine. It needs the `serve` extra. docs/serving.md is its manual.

A request passes the `guards`, is parsed by `protocol`, runs in the engine as one of the `jobs`, and is answered in the
shapes of `replies`. `app` joins those, and `process` listens and shuts down.
"""
