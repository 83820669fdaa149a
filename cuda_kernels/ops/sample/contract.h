#pragma once

#include "ck/contract.h"

namespace ck {

/// Draw one token for each row of logits.
///
/// The steps are temperature, top-k, top-p on what remains, then min-p. Each keeps all tokens that
/// tie at its edge, and always the likeliest. A row with a NaN or no finite logit gives -1, as does
/// a temperature in an array that is negative or NaN. [Sampling](sampling.md) says more.
struct CK_OP(name="sample") Sample {
  Leading leading;
  /// Up to 2^24 for each row. `-inf` rules a token out.
  In logits CK(shape="... n", dtype="floats");
  /// Divides the logits. 0 takes the likeliest token, and the first of several.
  In temperature CK(shape="...", dtype="floats", keyword=True, number=True, default=1.0, min=0.0);
  /// Keep this many of the likeliest. In an array, 0 or less keeps all.
  In top_k CK(shape="...", dtype="indices", optional=True, keyword=True, number=True, min=1);
  /// Keep the fewest of the likeliest whose probabilities add up to this.
  In top_p CK(shape="...", dtype="floats", optional=True, keyword=True, number=True, min=0.0, max=1.0);
  /// Keep those that are at least this times as likely as the likeliest.
  In min_p CK(shape="...", dtype="floats", optional=True, keyword=True, number=True, min=0.0, max=1.0);
  /// Advanced by each call and each replay. By default one that the system's entropy seeded.
  InOut rng CK(shape="3", dtype="uint64", optional=True, keyword=True, generator=True);
  /// The tokens.
  Out ids CK(shape="...", dtype="int32");
};

}  // namespace ck
