# grf's calibration test and RATEs of given predictions, for heterogeneity.py.
# Arguments: the data, and the file to write.
arguments <- commandArgs(trailingOnly = TRUE)
data <- read.csv(arguments[1])
weights <- if (length(unique(data$weight)) > 1) data$weight
clusters <- if (anyDuplicated(data$cluster)) data$cluster

# test_calibration reads its predictions from a forest, so a small one is given ours.
forest <- grf::causal_forest(
  as.matrix(data["prediction"]), data$y, data$z, Y.hat = data$expected, W.hat = data$propensity,
  sample.weights = weights, clusters = clusters, num.trees = 50
)
forest$predictions[] <- data$prediction
calibration <- grf::test_calibration(forest)

set.seed(1)
rates <- sapply(c("AUTOC", "QINI"), function(target) {
  rate <- grf::rank_average_treatment_effect.fit(
    data$score, data$prediction, target = target, R = 1000,
    sample.weights = weights, clusters = clusters
  )
  c(rate$estimate, rate$std.err)
})
write.csv(rbind(calibration[, 1:2], t(rates)), arguments[2], row.names = FALSE)
