"""GPTQ as in Algorithm 1 of its paper, with nothing of fpconv's."""

import ml_dtypes
import numpy as np

E2M1, E4M3 = ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e4m3fn


def nearest(values, element):
    limit = float(ml_dtypes.finfo(element).max)
    return np.clip(values, -limit, limit).astype(element).astype(np.float64)


def textbook_gptq(weights, hessian, order, element, candidates, group=1):
    """`candidates(column, weights of its group)` lists scales to try, with one for each row."""
    left = weights[:, order].astype(np.float64)
    upper = np.linalg.cholesky(np.linalg.inv(hessian[np.ix_(order, order)])).T
    for first in range(0, len(order), group):
        tried, losses = [], []
        for scales in candidates(order[first], left[:, first : first + group]):
            own, loss = left.copy(), 0
            for j in range(first, first + group):
                rounded = nearest(own[:, j] / scales, element) * scales
                error = (own[:, j] - rounded) / upper[j, j]
                own[:, j:] -= np.outer(error, upper[j, j:])
                loss += error**2
            tried.append(own)
            losses.append(loss)
        left = np.array(tried)[np.argmin(losses, 0), np.arange(len(left))]
    return left[:, np.argsort(order)]
