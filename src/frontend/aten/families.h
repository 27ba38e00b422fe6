// The converters, one file for each family of operators. docs/adding-an-operator.md shows how to
// add one.
#pragma once

#include <array>

#include "frontend/aten/converter.h"

namespace flambeau::aten {

Converters activations();
Converters arithmetic();
Converters attention();
Converters checks();
Converters convolutions();
Converters creation();
Converters detection();
Converters distances();
Converters gathers();
Converters grids();
Converters linalg();
Converters losses();
Converters maths();
Converters norms();
Converters pools();
Converters products();
Converters quantisation();
Converters random_numbers();
Converters rearrangements();
Converters recurrences();
Converters reductions();
Converters reinterpretations();
Converters resampling();
Converters scans();
Converters scatters();
Converters selections();
Converters sorting();
Converters spectra();
Converters views();

inline constexpr std::array kFamilies{activations,    arithmetic,
                                      attention,      checks,
                                      convolutions,   creation,
                                      detection,      distances,
                                      gathers,        grids,
                                      linalg,         losses,
                                      maths,          norms,
                                      pools,          products,
                                      quantisation,   random_numbers,
                                      rearrangements, recurrences,
                                      reductions,     reinterpretations,
                                      resampling,     scans,
                                      scatters,       selections,
                                      sorting,        spectra,
                                      views};

}  // namespace flambeau::aten
