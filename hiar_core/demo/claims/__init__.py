"""The paper's comparisons, trained and measured at the demo's scale."""
