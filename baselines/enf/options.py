"""Training options of the ENF detector."""

from dataclasses import dataclass
from typing import Literal

from allm.baselines.enf.baseband import BASEBAND_RATE, HARMONIC_ORDERS
from allm.baselines.enf.denoising import DENOISING_STAGES
from allm.baselines.enf.presence import MIN_DURATION_SECONDS
from allm.options import option, validate_option

MAX_CLIP_COUNT = 400_000
MAX_KERNEL_SIZE = MIN_DURATION_SECONDS * BASEBAND_RATE


@dataclass
class EnfOptions:
    """Options of `allm train --detector enf`. Each field is a flag and a key of `detector.json`."""

    method: Literal["phase", "paper"] = option("phase", "Detect phase jumps, or use the paper's frequency-track CNN.")
    clips: int | None = option(None, "Number of 10 s training clips. Default: 40,000 to 100,000, by the data's length.")
    simulated_share: float = option(0.25, "Fraction of training clips that come from simulated recordings.")
    augment_share: float = option(0.35, "Probability of adding simulated noise to each other training clip.")
    hum_test: bool = option(True, "Return `undetermined` without hum. Disable it only to evaluate on audio with hum.")
    harmonics: list[int] = option([1, 2, 3], "With --method paper: the harmonics whose tracks are the input channels.")
    denoise: list[str] = option(list(DENOISING_STAGES), "With --method paper: vmd, rfa, both, or none.")
    filters: int = option(75, "With --method paper: the number of convolution filters.")
    kernel_size: int = option(130, "With --method paper: the length of each convolution filter.")

    def __post_init__(self) -> None:
        stage_names = ",".join(self.denoise).lower().split(",")
        self.denoise = [name for name in stage_names if name not in ("", "none")]
        validate_option(set(self.denoise) <= set(DENOISING_STAGES), "denoise takes vmd, rfa, or none")
        validate_option(
            self.harmonics and set(self.harmonics) <= set(HARMONIC_ORDERS),
            f"harmonics must be from 1 to {HARMONIC_ORDERS[-1]}",
        )
        validate_option(
            self.clips is None or 4 <= self.clips <= MAX_CLIP_COUNT, f"clips must be from 4 to {MAX_CLIP_COUNT:,}"
        )
        validate_option(0 <= self.simulated_share <= 1, "simulated_share must be from 0 to 1")
        validate_option(0 <= self.augment_share <= 1, "augment_share must be from 0 to 1")
        validate_option(1 <= self.filters <= 4096, "filters must be from 1 to 4,096")
        validate_option(1 <= self.kernel_size <= MAX_KERNEL_SIZE, f"kernel_size must be from 1 to {MAX_KERNEL_SIZE}")
