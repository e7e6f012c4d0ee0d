"""Models written with Paddle, and the script that exports them with reference values."""
