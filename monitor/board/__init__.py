"""The TrainerMon tab of TensorBoard, and the report: what the pages in `dashboards/board/` are given to draw."""
