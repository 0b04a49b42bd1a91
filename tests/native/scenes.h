// What the driver can put its ranks through.
#pragma once

#include "tests/native/rank.h"

namespace driver {

struct Scene {
  const char* name;
  void (*play)(Rank&);
  int least_ranks;
};

const std::vector<Scene>& scenes();

}  // namespace driver
