"""Run a program at a longer length than its inputs have, with the result that they would give."""
