"""Readers for the standard corpora in their download layouts, one module for each corpus.

A reader takes a directory and the `DataOptions`, and returns a list of `RawTable`. The list is empty if the directory
does not contain that corpus. To add a corpus, write its reader and append it to `CORPUS_READERS`.
"""

from allm.data.corpora.asvspoof5 import read_asvspoof5
from allm.data.corpora.asvspoof2019 import read_asvspoof2019
from allm.data.corpora.asvspoof2021 import read_asvspoof2021
from allm.data.corpora.fake_or_real import read_fake_or_real
from allm.data.corpora.fakeavceleb import read_fakeavceleb
from allm.data.corpora.in_the_wild import read_in_the_wild
from allm.data.corpora.mlaad import read_mlaad
from allm.data.corpora.partialspoof import read_partialspoof
from allm.data.corpora.wavefake import read_wavefake

CORPUS_READERS = [
    read_asvspoof2019,
    read_asvspoof2021,
    read_asvspoof5,
    read_partialspoof,
    read_in_the_wild,
    read_mlaad,
    read_fake_or_real,
    read_wavefake,
    read_fakeavceleb,
]
