#include "support/expectations.hpp"

int main(int argc, char** argv) {
  ub::test::prepare_environment(8);
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
