import pytest


@pytest.fixture
def benchmark_runner(capsys):
    """A function that runs a benchmark module, and returns its table as a dict from the first cell to the others."""

    def run_benchmark(module, *arguments):
        capsys.readouterr()  # discards the output of earlier setup
        assert not module.main([str(argument) for argument in arguments])
        cells_by_title = {}
        for line in capsys.readouterr().out.splitlines()[2:]:
            title, *cells = [cell.strip() for cell in line.split("|")[1:-1]]
            cells_by_title[title] = cells
        return cells_by_title

    return run_benchmark
