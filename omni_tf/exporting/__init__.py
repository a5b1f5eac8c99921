"""Writing models for other runtimes. `inference.exported_predictor` runs the exports."""
