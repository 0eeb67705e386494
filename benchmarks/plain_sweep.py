"""The baseline: the incremental sweep in eager float64 PyTorch, with the whole residual array.

It stays as it is while the product's engines improve.
"""

import torch

BLOCK = 128


def plain_fit(vectors, labels):
    """The paper's estimator: log-priors, means and covariances."""
    vectors, labels = torch.as_tensor(vectors).double(), torch.as_tensor(labels)
    width, counts = vectors.shape[1], labels.bincount()
    means, covariances = [], []
    for value, count in enumerate(counts.tolist()):
        own = vectors[labels == value]
        means.append(own.mean(0))
        centred = own - means[-1]
        scatter = centred.T @ centred
        covariances.append((scatter + (scatter.diagonal() / count).diag()) / (count + 2 * width + 4))
    return (counts.double() / counts.sum()).log(), torch.stack(means), torch.stack(covariances)


def plain_sweep(log_priors, means, covariances, vectors, labels, k):
    vectors, labels = torch.as_tensor(vectors).double(), torch.as_tensor(labels)
    residuals = vectors - means[:, None]
    variances = covariances.diagonal(dim1=1, dim2=2).clone()
    joint = log_priors[:, None].repeat(1, len(labels))
    loadings = means.new_zeros((len(means), 0, means.shape[1]))
    chosen = []
    for _ in range(k):
        scores = torch.zeros_like(means[0])
        log_variances = variances.log()[:, None]
        for start in range(0, len(labels), BLOCK):
            block = slice(start, start + BLOCK)
            logits = joint[:, block, None] - 0.5 * (
                log_variances + residuals[:, block] ** 2 / variances[:, None]
            )
            true = logits[labels[block], torch.arange(logits.shape[1], device=logits.device)]
            scores += (true - logits.logsumexp(0)).sum(0)
        scores[chosen] = -torch.inf
        best = int(scores.argmax())
        chosen.append(best)
        deviation = variances[:, best, None].sqrt()
        whitened = residuals[:, :, best] / deviation
        loading = (covariances[:, best] - (loadings[:, :, best, None] * loadings).sum(1)) / deviation
        joint -= deviation.log() + 0.5 * whitened**2
        residuals.baddbmm_(whitened[:, :, None], loading[:, None], alpha=-1)
        variances -= loading**2
        variances[:, chosen] = 1
        loadings = torch.cat([loadings, loading[:, None]], 1)
    return chosen
