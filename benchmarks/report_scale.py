"""Do time and memory grow linearly up to 20 studies of 500 trials? The trials are copies of the example's."""

import shutil
import time
import tracemalloc
from pathlib import Path
from tempfile import TemporaryDirectory

import amptune
from amptune.report import html
from amptune.study.folder import StudyFolder

EXAMPLE = StudyFolder(Path(__file__).parents[1] / "studies" / "example-high-rate")


def work(studies: list[Path]) -> None:
    assert len(amptune.trials(studies)) == 500 * len(amptune.compare(studies))
    html.page(*studies)


def main() -> None:
    records = EXAMPLE.trials()
    with TemporaryDirectory() as scratch:
        studies = [Path(scratch, f"study-{number}") for number in range(20)]
        for study in studies:
            shutil.copytree(EXAMPLE.path, study, ignore=shutil.ignore_patterns("trials", "report.html"))
            for number in range(500):
                (folder := StudyFolder(study).trial_folder(number)).mkdir(parents=True)
                (folder / "trial.json").write_text(
                    records[number % len(records)].model_copy(update={"number": number}).model_dump_json()
                )
        work(studies[:2])  # imports
        figures = []
        for count in (2, 20):
            began = time.process_time()
            work(studies[:count])
            seconds = time.process_time() - began
            tracemalloc.start()
            work(studies[:count])
            figures.append((seconds, tracemalloc.get_traced_memory()[1] / 2**20))
            tracemalloc.stop()
            print(f"{count} studies of 500 trials: {figures[-1][0]:.2f} s, {figures[-1][1]:.0f} MB")
    print(
        f"ten times the trials: {figures[1][0] / figures[0][0]:.1f} times the time, {figures[1][1] / figures[0][1]:.1f} times the memory"
    )


if __name__ == "__main__":
    main()
