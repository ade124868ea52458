"""The demo model's weights, the world that it was trained on, and the tools that measure it."""
