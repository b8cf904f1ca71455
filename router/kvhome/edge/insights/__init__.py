"""Session insights on the admin port: the JSON API, the dashboard, metrics and the turn log."""

from kvhome.edge.insights.price_file import load_prices
from kvhome.edge.insights.service import Insights

__all__ = ["Insights", "load_prices"]
