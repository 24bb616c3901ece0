"""The colour behind each palette index.

Index screens are twenty times cheaper to fetch than RGB screens, but ALE does not give out its palette, which
differs between NTSC and PAL games. So the console is made to show it: for one frame it runs a program that
paints every colour, and the two kinds of screen are compared.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_RAM_START = 0x80
_PAINTER = (
    *(0xA9, 0x00, 0x85, 0x01),  # LDA #0, STA VBLANK: the beam is on
    *(0x86, 0x06, 0x86, 0x07, 0x86, 0x08, 0x86, 0x09),  # STX to the four colour registers
    *(0xE8, 0xE8),  # INX, INX: colours are even
    *(0x4C, _RAM_START, 0x00),  # JMP to the start
)

# A saved state has each chip's name and then its registers, four bytes each. These two are set:
_PROGRAM_COUNTER = b"M6502Low", 5
_LINES_IN_LAST_FRAME = b"\0TIA", 5


def read_palette(ale: Any) -> NDArray[np.uint8]:
    """The 256 RGB colours of the game loaded in ``ale``, which must be reset before it is played."""
    start = ale.cloneState()
    for address, byte in enumerate(_PAINTER):
        ale.setRAM(address, byte)
    painting = ale.cloneState().serialize()
    painting = _with_register(painting, *_PROGRAM_COUNTER, _RAM_START)
    painting = _with_register(painting, *_LINES_IN_LAST_FRAME, 0)  # after an odd number, PAL shows no colour
    for _ in range(2):  # the first may only finish a frame that the game had begun
        ale.restoreState(type(start)(painting))
        ale.act(0)
    indices, places = np.unique(ale.getScreen(), return_index=True)
    if indices.tolist() != list(range(0, 256, 2)):
        raise RuntimeError("Cannot read the palette from this version of ale-py. Install ale-py 0.12.")
    palette = np.empty((256, 3), np.uint8)
    palette[0::2] = ale.getScreenRGB().reshape(-1, 3)[places]
    palette[1::2] = ale.getScreenGrayscale().reshape(-1, 1)[places]  # the grey of the colour before
    ale.restoreState(start)
    return palette


def _with_register(state: bytes, chip: bytes, register: int, value: int) -> bytes:
    if chip not in state:
        return state
    place = state.index(chip) + len(chip) + 4 * register
    return state[:place] + value.to_bytes(4, "little") + state[place + 4 :]
