from rolemaker import ps


class DampedSGD:
    slots = 0

    def update(self, values, gradient, state, info):
        # info.step, info.number (of this update, from 1), and info.staleness: the updates
        # that the table has had since the pushing worker pulled it
        values -= 0.1 / (1 + info.staleness) * gradient


table = ps.Dense(10, DampedSGD())
