import rolemaker as role_maker

role = role_maker.MPISymmetricRoleMaker()
role.generate_role()
role._barrier_all()
