"""The sum-of-functions optimizer, a baseline (Sohl-Dickstein, Poole and Ganguli, 2014).

Each term of a sum has a quadratic model, whose Hessian comes from BFGS on that term's own history.
A step goes to the minimum of the models' sum, and evaluates one term there. All of this happens in
a subspace of about three directions for each term, which the gradients span.

The thresholds of the safeguards are the authors' defaults, and are not tuned to any experiment.
"""

from typing import NamedTuple

import numpy as np

HISTORY, FIRST_CURVATURE, LEAST_SHARE = 10, 1e5, 1e-8
LEAST_LENGTH = 1e-5  # of the full step: a shorter one would give a secant of rounding errors
MOST_MEAN_STEPS = 10
OUTLIER_DEVIATIONS = 3
MOST_SURPRISE, RETREAT, MOST_RETREATS = 10, 0.01, 10


class Sample(NamedTuple):
    """A term at the point `x` of the subspace. The gradient is in the whole space."""

    x: np.ndarray
    value: float
    gradient: np.ndarray


class Model:
    """In the coordinates of the subspace. Its Hessian is `flat` · I + `bent`."""

    def __init__(self, x, value, g, flat):
        self.x, self.value, self.g, self.visits = x, value, g, 1
        self.flat, self.bent = flat, np.zeros((len(x), len(x)))
        self.steps = self.changes = np.empty((0, len(x)))

    def times(self, v):
        return self.flat * v + self.bent @ v

    def at(self, x):
        return self.value + (x - self.x) @ (self.g + self.times(x - self.x) / 2)

    def move_to(self, x, value, g):
        s, y = x - self.x, g - self.g
        self.x, self.value, self.g, self.visits = x, value, g, self.visits + 1
        if abs(s @ y) > LEAST_SHARE * np.linalg.norm(s) * np.linalg.norm(y):  # BFGS divides by it
            self._learn(s, y)

    def _learn(self, s, y):
        self.steps = np.vstack([self.steps, s])[-HISTORY:]
        self.changes = np.vstack([self.changes, y])[-HISTORY:]
        sizes = np.linalg.norm(self.steps, axis=1, keepdims=True)
        span = np.linalg.qr(np.vstack([self.steps, self.changes]).T)[0]
        steps, changes = self.steps / sizes @ span, self.changes / sizes @ span
        # BFGS starts from the least curvature of the smallest Hessian that fits the history.
        curvatures = np.linalg.svd(
            changes.T @ np.linalg.pinv(steps.T, LEAST_SHARE), compute_uv=False
        )
        self.flat = curvatures[curvatures > LEAST_SHARE * curvatures[0]].min()
        hessian = self.flat * np.eye(span.shape[1])
        # Pairs of negative curvature count too: they may be all that shows a steep direction.
        for s, y in zip(steps, changes, strict=True):
            image = hessian @ s
            if s @ y and s @ image:
                hessian += np.outer(y, y) / (s @ y) - np.outer(image, image) / (s @ image)
        values, vectors = np.linalg.eigh(hessian)
        is_sound = values > LEAST_SHARE * abs(values).max()
        values[~is_sound] = np.median(values[is_sound]) if is_sound.any() else curvatures[0]
        self.bent = span @ (vectors * (values - self.flat)) @ (span @ vectors).T


class SFO:
    """`evaluate(i, x)` gives the value and the gradient of term i."""

    def __init__(self, evaluate, terms, start, rng):
        self._evaluate, self._terms, self._start, self._rng = evaluate, terms, start, rng
        width = min(3 * terms + 3, len(start))
        self._basis, self._used = np.zeros((width, len(start)), start.dtype), 0
        self._x, self._models = np.zeros(width), []
        self._active, self._since_growth = min(2, terms), 0
        self._length, self._travelled, self._has_failed = 1.0, 0.0, False
        self.steps = self.evaluations = 0

    @property
    def x(self):
        return self._point(self._x)

    def run_until(self, passes):
        """A pass is as many evaluations as there are terms, with those that failed steps cost."""
        while self.evaluations < passes * self._terms:
            self.step()

    def step(self):
        # A failed step brings two gradients.
        if self._used + 2 > len(self._basis) and len(self._basis) < len(self._start):
            self._collapse()
        self.steps += 1
        if not self._models:
            self._record(0, self._sample_here(0), FIRST_CURVATURE)
            return
        hessian = sum(m.bent + m.flat * np.eye(len(self._x)) for m in self._models)
        self._grow_if_due(hessian)
        move = self._propose(hessian)
        i = self._choose_term(self._x + move, hessian)
        trial = self._sample(i, self._x + move)
        self._has_failed = self._is_failure(i, trial, gain=move @ hessian @ move / 2)
        if self._has_failed:
            self._length = max(self._length / 2, LEAST_LENGTH)
            samples = self._recover(i, trial)
        else:
            self._length += (1 - self._length) / self._terms
            samples = [trial]
        typical = np.median(np.linalg.eigvalsh(hessian)) / self._active
        for sample in samples:
            self._record(i, sample, typical)
        self._travelled += np.linalg.norm(samples[-1].x - self._x)
        self._x = samples[-1].x

    def _propose(self, hessian):
        slope = sum(m.g + m.times(self._x - m.x) for m in self._models)
        move = -self._length * np.linalg.solve(hessian, slope)
        longest = MOST_MEAN_STEPS * self._travelled / self.evaluations
        if self.evaluations > self._terms and 0 < longest < (size := np.linalg.norm(move)):
            move *= longest / size
        return move

    def _choose_term(self, x, hessian):
        """One that lacks a secant, or else the one last seen farthest from `x`."""
        if self._models[-1].visits < 2:
            return len(self._models) - 1
        if len(self._models) < self._active:
            return len(self._models)
        by_own_curvature = self._rng.random() < 0.5
        gaps = [(m, x - m.x) for m in self._models]
        return np.argmax([d @ (m.times(d) if by_own_curvature else hessian @ d) for m, d in gaps])

    def _is_failure(self, i, trial, gain):
        """Whether term i exceeds its model by more than the other terms are expected to gain."""
        if trial.value == np.inf:
            return True
        if i == len(self._models):  # it has no model yet, so it is judged by the others
            values = [m.value for m in self._models]
            return trial.value > np.mean(values) + OUTLIER_DEVIATIONS * np.std(values)
        last, predicted = self._models[i].value, self._models[i].at(trial.x)
        return trial.value > last and trial.value - predicted > gain - (last - predicted)

    def _recover(self, i, trial):
        """Term i at both ends of a failed step, the better one last."""
        here = self._sample_here(i)
        is_known = i < len(self._models)
        expected = abs(self._models[i].at(trial.x) - self._models[i].value) if is_known else np.inf
        # A secant to a point where the term has blown up would make its model far too stiff.
        for _ in range(MOST_RETREATS):
            if trial.value - here.value < MOST_SURPRISE * expected or trial.value <= here.value:
                break
            trial = self._sample(i, here.x + RETREAT * (trial.x - here.x))
        if trial.value == np.inf:
            return [here]
        return [here, trial] if trial.value < here.value else [trial, here]

    def _sample(self, i, x):
        """Its value is infinite if anything in it is not finite."""
        self.evaluations += 1
        value, gradient = self._evaluate(i, self._point(x))
        is_finite = np.isfinite(value) and np.isfinite(gradient).all()
        return Sample(x, value if is_finite else np.inf, gradient)

    def _sample_here(self, i):
        if (sample := self._sample(i, self._x)).value == np.inf:
            raise FloatingPointError(f"term {i} is not finite, and there is no step to take back")
        return sample

    def _record(self, i, sample, curvature_if_new):
        g = self._absorb(sample.gradient)
        if i == len(self._models):
            self._models.append(Model(sample.x, sample.value, g, curvature_if_new))
        else:
            self._models[i].move_to(sample.x, sample.value, g)

    def _point(self, x):
        return self._start + x[: self._used].astype(self._start.dtype) @ self._basis[: self._used]

    def _grow_if_due(self, hessian):
        """A term joins after a failure, after a pass, or when the mean gradient is within its
        standard error. It waits until the last to join has been evaluated twice."""
        count, waited = len(self._models), self._since_growth
        self._since_growth += 1
        if count < self._active or count == self._terms or self._models[-1].visits < 2:
            return
        gradients = np.array([m.g for m in self._models])
        products = gradients @ np.linalg.solve(hessian, gradients.T)
        signal = products.mean()
        noise = (products.diagonal().mean() - signal) / (count - 1)
        if self._has_failed or waited > count or noise >= signal:
            self._active, self._since_growth = count + 1, 0

    def _absorb(self, gradient):
        """Add the direction that a gradient has outside the subspace, and give its coordinates."""
        basis, g, rest = self._basis[: self._used], np.zeros(len(self._x)), gradient
        for _ in range(2):  # once more if rounding may have left some of the subspace in it
            before, inside = np.linalg.norm(rest), basis @ rest
            g[: self._used] += inside
            rest = rest - inside @ basis
            if (size := np.linalg.norm(rest)) > before / 2:
                if self._used < len(self._basis):
                    self._basis[self._used], g[self._used] = rest / size, size
                    self._used += 1
                break
        return g

    def _collapse(self):
        """Keep the directions of the present point, and of each term's last point and gradient."""
        kept = np.linalg.qr(np.array([self._x, *(v for m in self._models for v in (m.x, m.g))]).T)[
            0
        ].T
        turn = np.zeros((len(self._x),) * 2)
        self._used, turn[: len(kept)] = len(kept), kept
        self._basis[: len(kept)] = kept.astype(self._basis.dtype) @ self._basis
        self._x = turn @ self._x
        for m in self._models:
            m.x, m.g, m.bent = turn @ m.x, turn @ m.g, turn @ m.bent @ turn.T
            m.steps, m.changes = m.steps @ turn.T, m.changes @ turn.T
