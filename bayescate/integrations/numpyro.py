"""Forests as terms of a NumPyro model, with NUTS for its other parameters.

The model must be Gaussian in each forest, row by row, given everything else. Derivatives of its
density then give every row's residual and precision, which is all that the tree kernels need.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from numpyro import handlers
from numpyro.distributions import Distribution, constraints
from numpyro.infer import MCMC, NUTS, Predictive, init_to_uniform
from numpyro.infer.mcmc import MCMCKernel
from numpyro.infer.util import initialize_model, potential_energy

from bayescate.data.schema import Schema, resolve_max_bins
from bayescate.data.table import Names, Roles, Table
from bayescate.data.values import Outcome
from bayescate.errors import InputError, check_count
from bayescate.kernels import Schedule, State, Sweep
from bayescate.kernels.base import derive_key
from bayescate.likelihoods.normal import NormalLikelihood
from bayescate.models.estimator import make_problem
from bayescate.models.prior import ForestPrior, build_forest_kernels
from bayescate.results.inputs import Inputs, Run
from bayescate.results.surface import PosteriorFunction
from bayescate.results.terms import Rows, Term
from bayescate.trees import Features, StoredForest

_DEFAULT = ForestPrior(num_trees=50, alpha=0.95, beta=2.0, min_leaf=5, variance=1.0)
_PRIOR_STEPS = 500
_VALUES = "_forest_values"
_NOT_GAUSSIAN = (
    "The model is not Gaussian in the forest {!r}, row by row, so its trees cannot be sampled "
    "exactly. The forest may enter only the means of independent Normal or LogNormal sites, "
    "linearly, with each row's value reaching only that row. For a binary outcome or a variance "
    "forest use bayescate.bart; for Student-t noise, sample a Gamma precision for each row. An "
    "outcome far from unit scale can also fail this check, by float32 rounding."
)

_Vector = Float[Array, " rows"]
_Energy = Callable[[_Vector], Float[Array, ""]]


class Forest:
    """A sum of trees over some rows' covariates. Make it outside the model, and call it inside.

    Parameters
    ----------
    name
        Its site in the model, and in the samples.
    data, covariates, categorical, max_bins
        The rows to fit, as in `bayescate.bart`. By default every column is a covariate.
    prior
        Changes to 50 trees, alpha 0.95, beta 2, min_leaf 5 and variance 1. The variance is in the
        forest's own units, and the forest is centred on zero.
    """

    def __init__(
        self,
        name: str,
        data: Table,
        *,
        covariates: Names | None = None,
        categorical: Names | None = None,
        prior: ForestPrior | None = None,
        max_bins: int | None = None,
    ):
        frame = Roles.from_table(data, {}, covariates).covariates
        placeholder = Outcome(None, np.zeros(len(frame)), 0.0, 1.0)
        self.name, self.num_rows = name, len(frame)
        max_bins = resolve_max_bins(max_bins, frame)
        self.schema = Schema.from_table(data, frame, placeholder, categorical, max_bins)
        self.features = self.schema.encode(frame)
        run = Run("warm_start", Schedule(1, 0, 1, sweeps=1), seed=0)
        inputs = Inputs(NormalLikelihood(), placeholder, frame, self.schema, self.features, run)
        problem = make_problem(
            [lambda stage: Sweep(**build_forest_kernels("f", prior, _DEFAULT, inputs, stage))],
            inputs,
        )
        self.kernel: Any = jax.tree.map(jnp.asarray, problem.kernel)
        self.data = jax.tree.map(jnp.asarray, problem.data)

    def __call__(self, data: Table | None = None) -> _Vector:
        """The forest's value in each row of `data`; by default, in the fitted rows.

        Other rows need `predict`, and their site is the forest's name with "_new".
        """
        schema = self.schema
        features = self.features if data is None else schema.encode(schema.read_frame(data))
        if np.array_equal(features.bins, self.features.bins):
            return numpyro.sample(self.name, _Site(self, self.features))
        return numpyro.sample(f"{self.name}_new", _Site(self, features))

    def values(self, state: State) -> _Vector:
        return state.terms["f"].fitted[: self.num_rows].astype(float)

    def update(
        self,
        key: PRNGKeyArray,
        state: State,
        energy: _Energy,
        warm: Bool[Array, ""] | bool,
        steps: int,
    ) -> State:
        """Move the trees, given the model's potential energy as a function of their values."""
        before = self.values(state)
        slope, precision = _compute_derivatives(energy, before)
        residual = jnp.where(precision > 0, -slope / precision, 0)
        residual, padded = (
            jnp.pad(values, (0, self.data.mask.size - self.num_rows)).astype(jnp.float32)
            for values in (residual, precision)
        )
        state = replace(state, residual=residual, precision=padded)
        exact = functools.partial(self._run_steps, key, steps=steps)
        if warm is False:
            state = exact(state)
        else:
            state = lax.cond(
                warm, lambda s: self.kernel.first.step(key, s, self.data)[0], exact, state
            )
        # The check in `init` covers two points; this one covers every point that is visited.
        is_invalid = ~_is_quadratic(energy, before, slope, precision, self.values(state))
        return eqx.error_if(state, is_invalid, _NOT_GAUSSIAN.format(self.name))

    def draw_prior(self, key: PRNGKeyArray) -> _Vector:
        """Return the last state's values in a chain without the likelihood."""
        state = self.kernel.main.init(key, replace(self.data, precision=0.0))
        return self.values(self._run_steps(key, state, _PRIOR_STEPS))

    def _run_steps(self, key: PRNGKeyArray, state: State, steps: int) -> State:
        def step(index: Int[Array, ""], state: State) -> State:
            return self.kernel.main.step(derive_key(key, index), state, self.data)[0]

        return lax.fori_loop(0, steps, step, state)


class _Site(Distribution):
    """A forest's values. The tree kernels apply their prior, so the site adds no density."""

    support = constraints.real_vector
    pytree_aux_fields = ("forest", "features")

    def __init__(self, forest: Forest, features: Features):
        self.forest, self.features = forest, features
        super().__init__(event_shape=(features.num_rows,))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        if self.features is not self.forest.features:
            raise InputError(
                f"The forest {self.forest.name!r} was called on rows that it was not made from. To "
                "predict them, use bayescate.integrations.numpyro.predict."
            )
        draws = lax.map(self.forest.draw_prior, jax.random.split(key, math.prod(sample_shape)))
        return draws.reshape(self.shape(sample_shape))

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        return jnp.zeros(jnp.shape(value)[:-1])


class ForestNUTSState(NamedTuple):
    """A chain's state. Collect NUTS's other fields as in ``extra_fields=["hmc.num_steps"]``."""

    z: dict[str, Any]
    diverging: Bool[Array, ""]
    trees: dict[str, Any]
    hmc: Any
    forests: dict[str, State]
    rng_key: PRNGKeyArray

    @property
    def energy(self) -> Float[Array, ""]:
        return self.hmc.energy


class ForestNUTS(MCMCKernel):
    """Alternate Metropolis-Hastings moves of a model's forests with NUTS on all else.

    Parameters
    ----------
    sweeps
        The first iterations of the warm-up regrow the forests from the root, as a warm start.
    forest_steps
        Moves of every tree in each later iteration.
    **options
        Passed to `numpyro.infer.NUTS`.
    """

    sample_field = "z"
    default_fields = ("z", "diverging", "energy", "trees")

    def __init__(
        self, model: Callable[..., Any], *, sweeps: int = 5, forest_steps: int = 4, **options: Any
    ):
        check_count("sweeps", sweeps, 0)
        check_count("forest_steps", forest_steps, 1)
        self.model, self.sweeps, self.forest_steps = model, sweeps, forest_steps
        self.nuts = NUTS(self._run_conditioned_model, **options)

    def init(
        self,
        rng_key: PRNGKeyArray,
        num_warmup: int,
        init_params: Any,
        model_args: tuple[Any, ...],
        model_kwargs: dict[str, Any],
    ) -> ForestNUTSState:
        if not numpyro.util.is_prng_key(rng_key):
            raise InputError("Use chain_method=jax.vmap in place of 'vectorized'.")
        with jax.ensure_compile_time_eval():
            self.forests = self._validate_forests(model_args, model_kwargs)
        self.warm_iterations = min(self.sweeps, num_warmup)
        key, nuts_key = jax.random.split(rng_key)
        states = {name: f.kernel.main.init(key, f.data) for name, f in self.forests.items()}
        conditioned_kwargs = model_kwargs | {_VALUES: self._get_forest_values(states)}
        hmc = self.nuts.init(nuts_key, num_warmup, init_params, model_args, conditioned_kwargs)
        return self._build_state(hmc, states, key)

    def sample(
        self, state: ForestNUTSState, model_args: tuple[Any, ...], model_kwargs: dict[str, Any]
    ) -> ForestNUTSState:
        # NumPyro replaces `rng_key` to continue a chain, so NUTS takes its key from that too.
        key, nuts_key, *keys = jax.random.split(state.rng_key, 2 + len(self.forests))
        hmc, states = state.hmc._replace(rng_key=nuts_key), dict(state.forests)
        warm = self.warm_iterations > 0 and hmc.i < self.warm_iterations
        for forest_key, (name, forest) in zip(keys, self.forests.items(), strict=True):
            values = self._get_forest_values(states)
            energy = self._make_energy(name, values, hmc.z, model_args, model_kwargs)
            states[name] = forest.update(forest_key, states[name], energy, warm, self.forest_steps)
        conditioned_kwargs = model_kwargs | {_VALUES: self._get_forest_values(states)}
        # NUTS keeps the energy and gradient of its last point, which the forests have changed.
        energy, gradient = jax.value_and_grad(potential_energy, argnums=3)(
            self._run_conditioned_model, model_args, conditioned_kwargs, hmc.z
        )
        hmc = hmc._replace(potential_energy=energy, z_grad=gradient)
        hmc = self.nuts.sample(hmc, model_args, conditioned_kwargs)
        return self._build_state(hmc, states, key)

    def postprocess_fn(
        self, model_args: tuple[Any, ...], model_kwargs: dict[str, Any]
    ) -> Callable[[dict[str, Any]], dict[str, Any]]:
        def constrain(z: dict[str, Any]) -> dict[str, Any]:
            others = {name: value for name, value in z.items() if name != _VALUES}
            conditioned_kwargs = model_kwargs | {_VALUES: z[_VALUES]}
            return self.nuts.postprocess_fn(model_args, conditioned_kwargs)(others) | z[_VALUES]

        return constrain

    def get_diagnostics_str(self, state: ForestNUTSState) -> str:
        return self.nuts.get_diagnostics_str(state.hmc)

    def _run_conditioned_model(self, *args: Any, **kwargs: Any) -> Any:
        values = kwargs.pop(_VALUES)
        return handlers.condition(self.model, values)(*args, **kwargs)

    def _get_forest_values(self, states: Mapping[str, State]) -> dict[str, _Vector]:
        return {name: forest.values(states[name]) for name, forest in self.forests.items()}

    def _build_state(
        self, hmc: Any, states: dict[str, State], key: PRNGKeyArray
    ) -> ForestNUTSState:
        trees = {name: state.terms["f"].trees for name, state in states.items()}
        z = hmc.z | {_VALUES: self._get_forest_values(states)}
        return ForestNUTSState(z, hmc.diverging, trees, hmc, states, key)

    def _make_energy(
        self, name: str, values: dict[str, Any], z: Any, args: Any, kwargs: dict[str, Any]
    ) -> _Energy:
        return lambda forest_values: potential_energy(
            self._run_conditioned_model, args, kwargs | {_VALUES: values | {name: forest_values}}, z
        )

    def _validate_forests(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Forest]:
        sites = _trace_forest_sites(self.model, args, kwargs)
        if not sites:
            raise InputError("The model calls no Forest. Use numpyro.infer.NUTS.")
        generator = np.random.default_rng(0)
        values = {}
        for name, site in sites.items():
            if site.features is not site.forest.features:
                raise InputError(
                    f"The forest {site.forest.name!r} was made from other rows than the model "
                    "calls it on. Make it from the rows to fit."
                )
            values[name] = jnp.asarray(generator.normal(0, 0.1, site.event_shape))
        model, conditioned_kwargs = self._run_conditioned_model, kwargs | {_VALUES: values}
        start = initialize_model(
            jax.random.key(0), model, model_args=args, model_kwargs=conditioned_kwargs
        )
        for name, origin in values.items():
            energy = self._make_energy(name, values, start.param_info.z, args, kwargs)
            point = jnp.asarray(generator.normal(0, 3, origin.shape))
            if not _is_quadratic(energy, origin, *_compute_derivatives(energy, origin), point):
                raise InputError(_NOT_GAUSSIAN.format(name))
        return {name: site.forest for name, site in sites.items()}


def predict(mcmc: MCMC, key: PRNGKeyArray, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Run the model on new arguments for each posterior draw, as `numpyro.infer.Predictive` does.

    The result holds the observed and deterministic sites, and each forest's values under its name.
    """
    kernel = mcmc.sampler
    if not isinstance(kernel, ForestNUTS):
        raise InputError("predict needs a run of ForestNUTS.")
    trees, by_site, by_name = mcmc.get_extra_fields()["trees"], {}, {}
    for name, site in _trace_forest_sites(kernel.model, args, kwargs).items():
        stored = StoredForest.from_trees(trees[site.forest.name])
        function = PosteriorFunction((Term(stored),), Rows(site.features), chains=1)
        by_site[name] = by_name[site.forest.name] = jnp.asarray(function.compute_draws()[0])
    return Predictive(kernel.model, mcmc.get_samples() | by_site)(key, *args, **kwargs) | by_name


def _trace_forest_sites(
    model: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> dict[str, _Site]:
    def get_initial_value(site: dict[str, Any]) -> Any:
        if site["type"] != "sample" or not isinstance(_unwrap_distribution(site["fn"]), _Site):
            return init_to_uniform(site)
        if site["cond_indep_stack"]:
            raise InputError(f"Call the forest {site['name']!r} outside every plate.")
        return jnp.zeros(site["fn"].shape())

    seeded = handlers.substitute(handlers.seed(model, 0), substitute_fn=get_initial_value)
    sites = handlers.trace(seeded).get_trace(*args, **kwargs)
    return {name: site["fn"] for name, site in sites.items() if isinstance(site.get("fn"), _Site)}


def _unwrap_distribution(distribution: Any) -> Any:
    while hasattr(distribution, "base_dist"):
        distribution = distribution.base_dist
    return distribution


def _compute_derivatives(energy: _Energy, values: _Vector) -> tuple[_Vector, _Vector]:
    """The gradient, and the Hessian's diagonal supposing that it has nothing else."""
    return jax.jvp(jax.grad(energy), (values,), (jnp.ones_like(values),))


def _is_quadratic(
    energy: _Energy, origin: _Vector, slope: _Vector, precision: _Vector, point: _Vector
) -> Bool[Array, ""]:
    """Whether the derivatives at one point give the gradient at another, as they must."""
    change = precision * (point - origin)
    rounding = 0.01 * jnp.sqrt(precision) + 1e-3 * (jnp.abs(slope) + jnp.abs(change))
    matches = jnp.abs(jax.grad(energy)(point) - slope - change) <= rounding
    return jnp.all(matches & ((precision > 0) | (slope == 0)))
