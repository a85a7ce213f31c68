"""The models of ``portable_models`` in Stan, vectorised and with its GLM functions.

Indices arrive counted from 0, as in Python.
"""

PROGRAMS = {
    "meta_analysis": """
        data { vector[20] error, y; }
        parameters { real mu; real<lower=0> spread; vector[20] effect; }
        model {
          mu ~ normal(0, 5);
          spread ~ cauchy(0, 1);
          effect ~ normal(mu, spread);
          y ~ normal(effect, error);
        }""",
    "varying_slopes": """
        data { array[1500] int group; vector[1500] x, y; }
        transformed data { array[1500] int g; for (n in 1:1500) g[n] = group[n] + 1; }
        parameters {
          real mean_level, mean_slope;
          real<lower=0> level_sd, slope_sd, noise;
          vector[60] level, slope;
        }
        model {
          [mean_level, mean_slope] ~ normal(0, 5);
          [level_sd, slope_sd, noise] ~ normal(0, 2);
          level ~ normal(mean_level, level_sd);
          slope ~ normal(mean_slope, slope_sd);
          y ~ normal(level[g] + slope[g] .* x, noise);
        }""",
    "crossed_counts": """
        data { array[1000] int site, year, y; }
        transformed data {
          array[1000] int s, t;
          for (n in 1:1000) { s[n] = site[n] + 1; t[n] = year[n] + 1; }
        }
        parameters {
          real mu;
          real<lower=0> site_sd, year_sd;
          vector[100] by_site;
          vector[10] by_year;
        }
        model {
          mu ~ normal(0, 5);
          [site_sd, year_sd] ~ normal(0, 2);
          by_site ~ normal(0, site_sd);
          by_year ~ normal(0, year_sd);
          y ~ poisson_log(mu + by_site[s] + by_year[t]);
        }""",
    "item_response": """
        data { array[20, 150] int y; }
        parameters {
          real mu;
          real<lower=0> difficulty_sd, sharpness_sd, ability_sd;
          vector[20] difficulty, sharpness;
          vector[150] ability;
        }
        model {
          mu ~ normal(0, 5);
          [difficulty_sd, ability_sd] ~ normal(0, 2);
          sharpness_sd ~ normal(0, 0.5);
          difficulty ~ normal(mu, difficulty_sd);
          sharpness ~ normal(0, sharpness_sd);
          ability ~ normal(0, ability_sd);
          for (i in 1:20) y[i] ~ bernoulli_logit(exp(sharpness[i]) * (ability - difficulty[i]));
        }""",
    "nested_trials": """
        data { array[120] int region, y; vector[120] x; }
        transformed data { array[120] int r; for (n in 1:120) r[n] = region[n] + 1; }
        parameters {
          real mu, slope;
          real<lower=0> region_sd, clinic_sd;
          vector[8] by_region;
          vector[120] by_clinic;
        }
        model {
          [mu, slope] ~ normal(0, 5);
          [region_sd, clinic_sd] ~ normal(0, 1);
          by_region ~ normal(mu, region_sd);
          by_clinic ~ normal(by_region[r], clinic_sd);
          y ~ binomial_logit(30, by_clinic + slope * x);
        }""",
    "eight_schools": """
        data { vector[8] error, y; }
        parameters { real mu; real<lower=0> spread; vector[8] shift; }
        model {
          mu ~ normal(0, 5);
          spread ~ cauchy(0, 5);
          shift ~ std_normal();
          y ~ normal(mu + spread * shift, error);
        }""",
    "logistic": """
        data { matrix[1000, 15] x; array[1000] int y; }
        parameters { vector[15] weights; }
        model {
          weights ~ normal(0, 2);
          y ~ bernoulli_logit_glm(x, 0, weights);
        }""",
    "collinear": """
        data { matrix[500, 8] x; vector[500] y; }
        parameters { real<lower=0> noise; vector[8] weights; }
        model {
          noise ~ normal(0, 2);
          weights ~ normal(0, 10);
          y ~ normal_id_glm(x, 0, weights, noise);
        }""",
    "sparse_process": """
        data { array[40] matrix[40, 30] gaps; matrix[40, 40] identity; vector[40] y; }
        transformed data {
          matrix[1600, 30] pairs;
          for (i in 1:40) pairs[(40 * i - 39):(40 * i)] = gaps[i];
        }
        parameters { real<lower=0> height, noise, shrinkage; vector<lower=0>[30] relevance; }
        model {
          matrix[40, 40] distances = to_matrix(pairs * (shrinkage * relevance), 40, 40);
          matrix[40, 40] covariance = add_diag(height * exp(-distances / 2), noise + 1e-4);
          height ~ lognormal(0, 1);
          noise ~ lognormal(-4, 1);
          shrinkage ~ cauchy(0, 0.1);
          relevance ~ cauchy(0, 1);
          y ~ multi_normal_cholesky(rep_vector(0, 40), cholesky_decompose(covariance));
        }""",
}
