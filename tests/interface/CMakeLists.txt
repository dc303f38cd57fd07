reshard_test(interface SOURCES geometry_test.cpp layout_test.cpp LINK test_harness)
