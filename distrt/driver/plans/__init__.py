"""The plans of a session, and the measurements behind them."""
