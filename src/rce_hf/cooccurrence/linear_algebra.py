"""Linear algebra for count vectors: truncated SVD, ridge regression, whitening and Procrustes alignment."""

import torch
from scipy import sparse
from torch import Tensor
from torch.nn import functional

_SVD_OVERSAMPLING = 16
_SOLVER_TOLERANCE = 1e-12
# Whitening clamps smaller eigenvalues to this fraction of the largest.
_MIN_EIGENVALUE_RATIO = 1e-4
_EPSILON = 1e-9


class SparseMatrix:
    """A sparse matrix that multiplies dense tensors with `embedding_bag`.

    That is both multithreaded and deterministic, which scipy's product is not.

    Args:
        matrix: A scipy matrix of shape (row_count, column_count).
    """

    def __init__(self, matrix: sparse.sparray) -> None:
        self.shape = matrix.shape
        self._csr_tensors = _convert_to_csr_tensors(matrix)
        self._transposed_csr_tensors = _convert_to_csr_tensors(matrix.T)

    def multiply(self, dense: Tensor, transposed: bool = False) -> Tensor:
        """Compute `matrix @ dense`, or `matrix.T @ dense`.

        Args:
            dense: Of shape (column_count, size), or (row_count, size) if `transposed`.
            transposed: Whether to multiply by the transpose.

        Returns:
            The product, of shape (row_count, size), or (column_count, size) if `transposed`.
        """
        columns, row_offsets, values = self._transposed_csr_tensors if transposed else self._csr_tensors
        return functional.embedding_bag(
            columns, dense.contiguous(), row_offsets, mode="sum", per_sample_weights=values, include_last_offset=True
        )


def _convert_to_csr_tensors(matrix: sparse.sparray) -> tuple[Tensor, Tensor, Tensor]:
    """Return the column indices, the row offsets and the float32 values."""
    csr = matrix.tocsr()
    return torch.from_numpy(csr.indices), torch.from_numpy(csr.indptr), torch.from_numpy(csr.data).float()


def _compute_eigenvectors(symmetric_matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues in descending order, and the eigenvectors as columns."""
    # In float32 the solver can fail on the low-rank matrix of a tiny corpus.
    eigenvalues, eigenvectors = torch.linalg.eigh(symmetric_matrix.double())
    return eigenvalues.flip(0).float(), eigenvectors.flip(1).float()


def compute_principal_components(
    matrix: SparseMatrix, component_count: int, power_iterations: int, seed: int
) -> Tensor:
    """Project the rows of a matrix onto its first right singular vectors, by randomized SVD.

    Args:
        matrix: Of shape (row_count, column_count).
        component_count: The number of singular vectors.
        power_iterations: The number of subspace iterations.
        seed: The seed of the initial subspace.

    Returns:
        A tensor of shape (row_count, component_count), padded with zeros if `column_count` is smaller.
    """
    generator = torch.Generator().manual_seed(seed)
    basis = torch.randn(matrix.shape[1], component_count + _SVD_OVERSAMPLING, generator=generator)
    for _ in range(power_iterations):
        basis = torch.linalg.qr(matrix.multiply(matrix.multiply(basis), transposed=True)).Q
    projected_rows = matrix.multiply(basis)
    _, eigenvectors = _compute_eigenvectors(projected_rows.T @ projected_rows)
    components = projected_rows @ eigenvectors[:, :component_count]
    return functional.pad(components, (0, component_count - components.shape[1]))


class RidgeRegression:
    """Finds the `x` that minimizes `sum(sample_weights * (features @ x - targets) ** 2) + penalty * sum(x ** 2)`.

    Args:
        features: Of shape (sample_count, feature_count).
        sample_weights: Positive weights of shape (sample_count,).
        penalty: The L2 regularization strength.
    """

    def __init__(self, features: sparse.csr_array, sample_weights: Tensor, penalty: float) -> None:
        self._penalty = penalty
        self._sqrt_weights = sample_weights.sqrt()[:, None]
        weighted_features = features * self._sqrt_weights.numpy()
        self._weighted_features = SparseMatrix(weighted_features)
        gram_diagonal = torch.from_numpy(weighted_features.power(2).sum(0)).float()
        self._preconditioner = 1 / (gram_diagonal[:, None] + penalty)

    def solve(self, targets: Tensor, max_steps: int) -> Tensor:
        """Solve the normal equations by conjugate gradients with a Jacobi preconditioner.

        Args:
            targets: Of shape (sample_count, size).
            max_steps: The maximum number of iterations.

        Returns:
            The coefficients `x`, of shape (feature_count, size).
        """
        features = self._weighted_features
        residual = features.multiply(targets * self._sqrt_weights, transposed=True)
        preconditioned_residual = torch.zeros_like(residual)
        direction = torch.zeros_like(residual)
        coefficients = torch.zeros_like(residual)
        previous_squared_norm = 1.0
        for _ in range(max_steps):
            torch.mul(residual, self._preconditioner, out=preconditioned_residual)
            squared_norm = float(preconditioned_residual.flatten() @ residual.flatten())
            if squared_norm <= _SOLVER_TOLERANCE:
                break
            torch.add(preconditioned_residual, direction, alpha=squared_norm / previous_squared_norm, out=direction)
            hessian_product = features.multiply(features.multiply(direction), transposed=True)
            hessian_product.add_(direction, alpha=self._penalty)
            step_size = squared_norm / float(direction.flatten() @ hessian_product.flatten())
            coefficients.add_(direction, alpha=step_size)
            residual.sub_(hessian_product, alpha=step_size)
            previous_squared_norm = squared_norm
        return coefficients

    def predict(self, coefficients: Tensor) -> Tensor:
        """Compute `features @ coefficients`.

        Args:
            coefficients: Of shape (feature_count, size).

        Returns:
            The predictions, of shape (sample_count, size).
        """
        return self._weighted_features.multiply(coefficients).div_(self._sqrt_weights)


def whiten_vectors(vectors: Tensor, weights: Tensor, strength: float) -> Tensor:
    """Center, whiten and L2-normalize vectors. Zero rows stay zero.

    Args:
        vectors: Of shape (word_count, size).
        weights: Each row's weight in the mean and the covariance, of shape (word_count,).
        strength: 0 leaves the covariance unchanged, and 1 makes it isotropic.

    Returns:
        Unit vectors of shape (word_count, size).
    """
    vectors = functional.normalize(vectors)
    is_nonzero = vectors.any(1, keepdim=True)
    mean = weights @ vectors / (weights @ is_nonzero.float()).clamp(min=_EPSILON)
    vectors -= is_nonzero * mean
    eigenvalues, eigenvectors = _compute_eigenvectors((vectors * weights[:, None]).T @ vectors)
    eigenvalues = eigenvalues.clamp(min=eigenvalues[0] * _MIN_EIGENVALUE_RATIO + _EPSILON)
    return functional.normalize(vectors @ (eigenvectors * eigenvalues ** (-strength / 2)))


def align_procrustes(reference: Tensor, vectors: Tensor, weights: Tensor) -> Tensor:
    """Apply the orthogonal map that brings `vectors` closest to the directions of `reference`.

    Args:
        reference: Of shape (word_count, size).
        vectors: Of shape (word_count, size).
        weights: Each row's weight in the error, of shape (word_count,).

    Returns:
        The rotated `vectors`, of shape (word_count, size).
    """
    left, _, right = torch.linalg.svd((vectors * weights[:, None]).T @ functional.normalize(reference))
    return vectors @ left @ right
