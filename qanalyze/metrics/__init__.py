"""Error figures, and the running sums behind them."""
