# Each folder has a process of its own, since what lets one framework run without a GPU gets in another's way.
file(GLOB tests CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */test_*.py)
list(TRANSFORM tests REPLACE "/.*" "" OUTPUT_VARIABLE folders)
list(REMOVE_DUPLICATES folders)

# Many containers forbid caching bytecode. Each process of an engine would then compile the frameworks anew.
set(environment RESHARD=$<TARGET_FILE:reshard> PYTHONDONTWRITEBYTECODE=)

foreach(folder IN LISTS folders)
  add_test(NAME python_${folder} COMMAND ${Python_EXECUTABLE} -m pytest --quiet -rs tests/python/${folder}
    WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(python_${folder} PROPERTIES TIMEOUT 1200 COST 100 ENVIRONMENT "${environment}")
endforeach()
