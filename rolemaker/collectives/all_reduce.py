"""all_reduce: every member gets the combined result. It is the reduction's plain form."""

from rolemaker.collectives import reduction

bind = reduction.bind
