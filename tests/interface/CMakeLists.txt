reshard_test(interface SOURCES layout/geometry_test.cpp layout/layout_test.cpp layout/view_test.cpp LINK test_harness)
