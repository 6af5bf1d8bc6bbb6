"""Coverage-guided fuzzing of every parser. Run `python -m fuzz`; see docs/internals/fuzzing.md."""
