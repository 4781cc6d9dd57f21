"""Series that cover a whole job in a fixed space, by getting coarser as it goes on."""

_MOST_POINTS = 100
_MOST_FLOORS = 16


class StepTimes:
    """Sums over stretches of `width` steps."""

    def __init__(self) -> None:
        self.width = 1
        self.sums: list[list[float]] = []  # of steps, seconds and the rank's own seconds

    def add(self, step: int, seconds: float, own: float) -> None:
        while step > self.width * _MOST_POINTS:
            self.widen()
        index = (step - 1) // self.width
        while len(self.sums) <= index:
            self.sums.append([0, 0.0, 0.0])
        sums = self.sums[index]
        sums[0], sums[1], sums[2] = sums[0] + 1, sums[1] + seconds, sums[2] + own

    def widen(self) -> None:
        pairs = (self.sums[index : index + 2] for index in range(0, len(self.sums), 2))
        self.width, self.sums = 2 * self.width, [list(map(sum, zip(*pair, strict=True))) for pair in pairs]

    def means(self, column: int) -> list[float | None]:
        return [round(sums[column] / sums[0], 6) if sums[0] else None for sums in self.sums]


class Floors:
    """The lowest value of each period. A peak, as from an evaluation, leaves no trace in it."""

    def __init__(self) -> None:
        self.values: list[tuple[int, int]] = []  # with the step at which the period ended
        self._lowest = self._windows = 0
        self._windows_per_period = 1

    def add(self, value: int) -> None:
        self._lowest = min(self._lowest or value, value or self._lowest)

    def end_window(self, step: int) -> None:
        self._windows += 1
        if self._windows >= self._windows_per_period and self._lowest:
            self.values.append((self._lowest, step))
            self._lowest = self._windows = 0
        if len(self.values) == _MOST_FLOORS:
            pairs = zip(self.values[::2], self.values[1::2], strict=True)
            self.values = [(min(one[0], two[0]), two[1]) for one, two in pairs]
            self._windows_per_period *= 2
