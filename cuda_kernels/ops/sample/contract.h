#pragma once

#include "ck/contract.h"

namespace ck {

/// Draw one token for each row of logits.
///
/// The steps are penalties, temperature, top-k, top-p on what remains, then min-p. Each cut keeps
/// all tokens that tie at its edge, and always the likeliest. A row with a NaN or no finite logit
/// gives -1, as does a temperature in an array that is negative or NaN. [Sampling](sampling.md)
/// says more.
struct CK_OP(name="sample", error=2e-6, of="unit") Sample {
  Leading leading;
  char* penalized;  // the workspace with the logits after their penalties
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
  /// The tokens generated so far, for the penalties. An id out of range, such as -1, is padding.
  In history CK(shape="... length", dtype="indices", optional=True, keyword=True);
  /// Further tokens, which count only for `repetition_penalty`.
  In prompt CK(shape="... prompt_length", dtype="indices", optional=True, keyword=True);
  /// Divides the logit of a token in `history` or `prompt`, or multiplies it if it is negative.
  In repetition_penalty CK(shape="...", dtype="floats", optional=True, keyword=True, number=True, min=1e-6);
  /// Then taken from the logit of a token in `history`.
  In presence_penalty CK(shape="...", dtype="floats", optional=True, keyword=True, number=True);
  /// Taken from it once for each time that the token is there.
  In frequency_penalty CK(shape="...", dtype="floats", optional=True, keyword=True, number=True);
  /// A row's draw then depends only on this and `step`. One with a negative seed draws from `rng`.
  In seed CK(shape="...", dtype="indices", optional=True, keyword=True);
  /// Which of its seed's draws a row takes, such as the token's position. It comes with `seed`.
  In step CK(shape="...", dtype="indices", optional=True, keyword=True);
  /// Return `(ids, logprobs)`.
  bool return_logprobs CK(default=False);
  /// The tokens.
  Out ids CK(shape="...", dtype="int32");
  /// Each token's `log_softmax`, after the penalties and before the temperature. NaN for -1.
  Out logprobs CK(shape="...", dtype="float32", when="return_logprobs");
};

}  // namespace ck
