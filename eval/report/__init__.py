"""Tables, plots and report files of an evaluation."""
