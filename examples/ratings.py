"""Ratings for recommender.py: those of a MovieLens file, or made-up ones."""

import csv
import itertools
import re
from array import array
from pathlib import Path

import numpy as np

Ratings = tuple[np.ndarray, np.ndarray, np.ndarray]  # users, items and stars
HEADINGS = ("user(id)?", "(movie|item)(id)?", "ratings?")


def made_up(count: int = 100_000) -> Ratings:
    """A few users and items have most of the ratings, by Zipf's law. Always the same."""
    random, size = np.random.default_rng(0), 2000
    shares = 1 / np.arange(1, size + 1)
    users, items = random.choice(size, (2, count), p=shares / shares.sum())
    tastes, traits = random.normal(0, 0.5, (2, size, 5))
    stars = 3.5 + tastes[users, 0] + traits[items, 0] + random.normal(0, 0.3, count)
    stars += (tastes[users, 1:] * traits[items, 1:]).sum(axis=1)
    return users, items, (np.round(2 * stars) / 2).clip(0.5, 5).astype(np.float32)


def read(path: Path) -> Ratings:
    """u.data, ratings.dat or ratings.csv, also as pandas or a spreadsheet saves them."""
    users, items, stars = array("q"), array("q"), array("f")
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        lines = csv.reader(line.replace("::", ",").replace("\t", ",") for line in file)
        rows = (row for row in lines if "".join(row).strip())
        try:
            first = next(rows, [])
            columns, is_header = _columns(first)
            for row in rows if is_header else itertools.chain([first], rows):
                if len(row) != len(first):
                    raise ValueError(f"{len(row)} fields, where the first line has {len(first)}")
                user, item, rating = (row[column] for column in columns)
                users.append(int(user.removesuffix(".0")))
                items.append(int(item.removesuffix(".0")))
                stars.append(float(rating))
                if not 0 <= stars[-1] <= 5:
                    raise ValueError(f"the rating is {rating}")
            if len(stars) < 10:
                raise ValueError("the file ends with fewer than 10 ratings")
        except (ValueError, OverflowError, csv.Error) as error:
            raise ValueError(
                f"{path}, line {max(lines.line_num, 1)}: {error}. Each line needs a user id, a "
                "movie id and a rating from 0 to 5, with tabs, '::' or commas between them."
            ) from None
    return np.array(users), np.array(items), np.array(stars)


def _columns(first: list[str]) -> tuple[list[int], bool]:
    """Where the user, the item and the rating are, and whether the first row is a header."""
    if len(first) < 3:
        raise ValueError("fewer than 3 fields")
    words = [re.sub("[^a-z]", "", field.lower()) for field in first]
    named = [[at for at, word in enumerate(words) if re.fullmatch(each, word)] for each in HEADINGS]
    if all(named):
        return [places[0] for places in named], True
    if any(named):
        raise ValueError("the header does not name all of userId, movieId and rating")
    # pandas numbers the columns that have no names, and puts its index before them.
    start = int(first[0] == "" or len(first) == 5)
    is_numbered = first[start:] == [str(at) for at in range(len(first) - start)]
    return [start, start + 1, start + 2], is_numbered
