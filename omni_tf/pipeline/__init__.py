"""The method, from prepared data to trained models. Start reading at `core.run_pipeline`.

`run`, `train`, `distill`, `check` and `suggest` hold the commands. Each resolves its options to a
`PipelineConfig` or to plain values, and none calls another.
"""
