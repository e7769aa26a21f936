# Simulated counts, and R's residuals of them: run `Rscript make.R` in this folder. Made with sctransform 0.4.3.
set.seed(1)
n_cells <- 300
n_genes <- 40
means <- outer(rlnorm(n_genes, 0.5, 1.2), rlnorm(n_cells, 0, 0.5))
by_type <- matrix(rlnorm(n_genes * 4, 0, 0.8), n_genes)[, sample(4, n_cells, replace = TRUE)]
counts <- matrix(rnbinom(length(means), mu = means * by_type, size = 4), n_genes)
dimnames(counts) <- list(paste0("g", 1:n_genes), paste0("c", 1:n_cells))
inputs <- list(counts = counts, fractional = round(counts * runif(length(counts), 0.5, 1.5) / 10, 3))
for (kind in names(inputs)) {
  residuals <- suppressWarnings(sctransform::vst(inputs[[kind]], verbosity = 0)$y)
  write.csv(t(inputs[[kind]]), gzfile(paste0(kind, ".csv.gz")))
  write.csv(round(t(residuals), 3), gzfile(paste0(kind, "_residuals.csv.gz")))
}
