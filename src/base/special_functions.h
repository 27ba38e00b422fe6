// The functions that the C library lacks, with PyTorch's values at their poles and edges.
#pragma once

namespace flambeau {

double log_gamma(double x);
double inverse_erf(double y);
double bessel_i0(double x);
/// Order zero is the digamma function.
double polygamma(double order, double x);
/// The regularised incomplete gamma functions, which add up to one.
double lower_gamma(double a, double x);
double upper_gamma(double a, double x);

}  // namespace flambeau
