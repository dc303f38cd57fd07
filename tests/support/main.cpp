#include "support/runner.h"

int main(int argc, char** argv) { return reshard::test::run_catch(argc, argv); }
