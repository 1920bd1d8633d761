from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('ra_django', '0003_conditions_plans_and_guards'),
    ]

    operations = [
        migrations.CreateModel(
            name='SiteRecord',
            fields=[
                ('id', models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name='ID')),
                ('site_id', models.CharField(max_length=24)),
                ('database_instance', models.CharField(max_length=24)),
            ],
            options={
                'default_permissions': (),
            },
        ),
        migrations.AddField(
            model_name='ratelimit',
            name='counter_salt',
            field=models.BigIntegerField(db_default=0, default=0, editable=False),
        ),
    ]
