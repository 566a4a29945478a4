from torch import Tensor

from dgfreq.algorithms.erm import ERM
from dgfreq.augment.partners import shifted_partners
from dgfreq.fourier import swap_low_amplitude
from dgfreq.hparams import Uniform
from dgfreq.registry import ALGORITHMS


@ALGORITHMS.register
class FDA(ERM):
    """Fourier domain adaptation (Yang and Soatto, 2020): another image's lowest amplitudes.

    The authors take that image from the target domain. Here it is a source image of the same batch.
    """

    REPLAYABLE = True
    HPARAMS = ERM.HPARAMS | {
        "fda_beta": Uniform(
            *(0.01, 0.1),
            default=0.01,
            limits=(0, 0.5),
            doc="The highest frequency that is swapped, in cycles per pixel.",
        ),
    }

    def losses(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        donors = images.index_select(0, shifted_partners(len(images), self.rng))
        cycles = int(self.hparams["fda_beta"] * min(images.shape[2:]))
        return super().losses(swap_low_amplitude(images, donors, cycles), labels)
